# What leaves each of The Well's datasets as likely as it was, by the `dataset_name` in its files. Other data gets nothing.
# Each of these sets is uniform along its periodic axes, so all of those roll.
rayleigh_benard*: {rolls: all, flips: [x]}  # upside down, gravity would point the other way
euler_multi_quadrants_*: {rolls: all, flips: all, swaps: equal}
gray_scott_reaction_diffusion: {rolls: all, flips: all, swaps: equal}
shear_flow: {rolls: all, flips: all}  # a swap would turn the shear
turbulent_radiative_layer_2D: {rolls: all}  # a flip would reverse the shear, or put the cold gas on top
viscoelastic_instability*: {rolls: all, flips: [y]}  # the flow is driven along x
acoustic_scattering_maze: {swaps: equal}  # a flip would move the walls
acoustic_scattering_discontinuous: {swaps: equal}
helmholtz_staircase: {flips: [x]}
