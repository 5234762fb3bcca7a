# The first that fits is taken. The files of single test cases have no dimension of trajectories.
pdebench/darcy:
  when: {arrays: [tensor, nu]}
  steady: true
pdebench/cfd_3d: &cfd
  when: {arrays: [density, pressure, Vz, z-coordinate, t-coordinate]}
  dimensions: {density: &3d ["trajectory?", time, x, y, z], pressure: *3d, Vx: *3d, Vy: *3d, Vz: *3d}
  names: {Vx: velocity_x, Vy: velocity_y, Vz: velocity_z}
  time: t-coordinate
  coordinates: {x: x-coordinate, y: y-coordinate, z: z-coordinate}
  scalars: {eta: "eta?", zeta: "zeta?", M: "M?"}
pdebench/cfd_2d:
  <<: *cfd
  when: {arrays: [density, pressure, Vy, y-coordinate, t-coordinate]}
  dimensions: {density: &2d ["trajectory?", time, x, y], pressure: *2d, Vx: *2d, Vy: *2d}
  coordinates: {x: x-coordinate, y: y-coordinate}
pdebench/cfd_1d:
  <<: *cfd
  when: {arrays: [density, pressure, Vx, x-coordinate, t-coordinate]}
  dimensions: {density: &1d ["trajectory?", time, x], pressure: *1d, Vx: *1d}
  coordinates: {x: x-coordinate}
pdebench/scalar_1d:  # advection, Burgers and reaction-diffusion
  when: {arrays: [tensor, x-coordinate, t-coordinate]}
  dimensions: {tensor: *1d}
  names: {tensor: u}
  time: t-coordinate
  coordinates: {x: x-coordinate}
  scalars: {beta: "beta?", Nu: "Nu?", rho: "rho?"}
pdebench/shallow_water: &groups
  when: {name: rdb, arrays: &plane ["[0-9]*/data", "[0-9]*/grid/y", "[0-9]*/grid/t"]}
  groups: "[0-9]*"
  dimensions: {data: [time, x, y, channel]}
  channels: [height]
  time: grid/t
  coordinates: {x: grid/x, y: grid/y}
pdebench/diffusion_reaction:
  <<: *groups
  when: {name: diff-react, arrays: *plane}
  channels: [activator, inhibitor]
pdebench/groups_2d:  # one of those two under another name
  <<: *groups
  when: {arrays: *plane}
  channels: []
pdebench/diffusion_sorption:
  <<: *groups
  when: {arrays: ["[0-9]*/data", "[0-9]*/grid/x", "[0-9]*/grid/t"]}
  dimensions: {data: [time, x, channel]}
  channels: []
  names: {data: u}
  coordinates: {x: grid/x}
pdebench/incompressible:
  when: {arrays: [velocity, particles, force, t]}
  dimensions:
    velocity: [trajectory, time, x, y, component]
    particles: [trajectory, time, x, y, channel]
    force: [trajectory, x, y, component]
    t: [trajectory, time]
  time: t
  last_frame: latestIndex
