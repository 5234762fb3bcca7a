# Navier-Stokes with smoke. Each file has one group, named after its split.
pdearena:
  when: {arrays: ["[tv]*/u", "*/vx", "*/vy", "*/t", "*/x", "*/y"]}
  dimensions:
    u: &field [trajectory, time, x, y]
    vx: *field
    vy: *field
    t: [trajectory, time]
    x: [trajectory, x]
    y: [trajectory, y]
    buo_y: [trajectory]
    d[txy]: [trajectory]
  names: {u: smoke, vx: velocity_x, vy: velocity_y}
  time: t
  coordinates: {x: x, y: y}
  scalars: {dt: null, dx: null, dy: null}  # they repeat the times and the grid
