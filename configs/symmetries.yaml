# What leaves each of these datasets as likely as it was, by the `dataset_name` in its files. Data with another name or
# other fields gets nothing. Each of these sets is uniform along its periodic axes, so all of those roll.
rayleigh_benard*:
  fields: [buoyancy, pressure, velocity]
  symmetries: {rolls: all, flips: [x]}  # upside down, gravity would point the other way
euler_multi_quadrants_*:
  fields: [energy, density, pressure, momentum]
  symmetries: {rolls: all, flips: all, swaps: equal}
gray_scott_reaction_diffusion:
  fields: [A, B]
  symmetries: {rolls: all, flips: all, swaps: equal}
shear_flow:
  fields: [tracer, pressure, velocity]
  symmetries: {rolls: all, flips: all}  # a swap would turn the shear
turbulent_radiative_layer_2D:
  fields: [density, pressure, velocity]
  symmetries: {rolls: all}  # a flip would reverse the shear, or put the cold gas on top
viscoelastic_instability*:
  fields: [pressure, c_zz, velocity, C]
  symmetries: {rolls: all, flips: [y]}  # the flow is driven along x
acoustic_scattering_*:
  fields: [pressure, velocity, density, speed_of_sound]
  symmetries: {swaps: equal}  # a flip would move the walls
helmholtz_staircase:
  fields: [pressure_re, pressure_im, mask]
  symmetries: {flips: [x]}
kuramoto_sivashinsky:  # from `jaxretro simulate`; the others are The Well's
  fields: [slope]
  symmetries: {rolls: all, flips: all, swaps: equal}
