# Poseidon's data, joined or in the hub's pieces. The files hold no times, so `time` is the lead time that Poseidon's
# loader gives to one frame. The first that fits is taken.
pdegym/NS-Sines: &ns
  when: {name: NS-Sines, arrays: [velocity]}
  name: NS-Sines
  join: trajectory
  dimensions: {velocity: &stacked [trajectory, time, channel, x, y]}
  channels: [velocity_x, velocity_y, "tracer?"]
  time: 0.05
  trajectories: 20000
  splits: {valid: 120, test: 240}
pdegym/NS-Gauss: {<<: *ns, name: NS-Gauss, when: {name: NS-Gauss, arrays: [velocity]}}
pdegym/NS-PwC: {<<: *ns, name: NS-PwC, when: {name: NS-PwC, arrays: [velocity]}}
pdegym/NS-BB: {<<: *ns, name: NS-BB, when: {name: NS-BB, arrays: [velocity]}}
pdegym/NS-SVS: {<<: *ns, name: NS-SVS, when: {name: NS-SVS, arrays: [velocity]}}
pdegym/NS-SL:
  <<: *ns
  when: {name: NS-SL, arrays: [velocity]}
  name: NS-SL
  dimensions: {velocity: [trajectory, time, channel, y, x]}  # Poseidon's loader swaps the axes, and not the components
  axes: [x, y]
  trajectories: 40000
pdegym/FNS-KF:
  <<: *ns
  when: {name: FNS-KF, arrays: [solution]}
  name: FNS-KF
  dimensions: {solution: *stacked}
  channels: [velocity_x, velocity_y]
pdegym/CE-RP: &ce
  <<: *ns
  when: {name: CE-RP, arrays: [data]}
  name: CE-RP
  dimensions: {data: *stacked}
  channels: [density, velocity_x, velocity_y, pressure, "energy?"]
  trajectories: 10000
pdegym/CE-CRP: {<<: *ce, name: CE-CRP, when: {name: CE-CRP, arrays: [data]}}
pdegym/CE-KH: {<<: *ce, name: CE-KH, when: {name: CE-KH, arrays: [data]}}
pdegym/CE-Gauss: {<<: *ce, name: CE-Gauss, when: {name: CE-Gauss, arrays: [data]}}
pdegym/CE-RPUI: {<<: *ce, name: CE-RPUI, when: {name: CE-RPUI, arrays: [data]}}
pdegym/CE-RM: &rm
  <<: *ns
  when: {name: CE-RM, arrays: [solution]}
  name: CE-RM
  dimensions: {solution: *stacked}
  channels: [density, velocity_x, velocity_y, pressure, "tracer?"]
  trajectories: 1260
  splits: {valid: 100, test: 130}
pdegym/GCE-RT:
  <<: *rm
  when: {name: GCE-RT, arrays: [solution]}
  name: GCE-RT
  channels: [density, velocity_x, velocity_y, pressure, null, gravity]
  time: 0.1
pdegym/Wave-Layer: &wave
  <<: *ns
  when: {name: Wave-Layer}
  name: Wave-Layer
  dimensions: {solution: [trajectory, time, x, y], c: [trajectory, x, y]}
  channels: []
  names: {solution: u}
  trajectories: 10512
  splits: {valid: 60, test: 240}
pdegym/Wave-Gauss:
  <<: *wave
  when: {name: Wave-Gauss}
  name: Wave-Gauss
  time: 0.06666666666666667  # 1/15
pdegym/ACE:
  <<: *wave
  when: {name: ACE, arrays: [solution]}
  name: ACE
  time: 0.05263157894736842  # 1/19
  trajectories: 15000
pdegym/SE-AF: {when: {name: SE-AF}, steady: true}
pdegym/Poisson-Gauss: {when: {name: Poisson-Gauss}, steady: true}
pdegym/Helmholtz: {when: {arrays: [Sample_0/a, Sample_0/bc, Sample_0/u]}, steady: true}
# Under another name, only these two can be told by their arrays.
pdegym/NS: {<<: *ns, name: null, when: {arrays: ["velocity(sample=*, time=21, channel=3, x=*, y=*)"]}}
pdegym/CE: {<<: *ce, name: null, when: {arrays: ["data(sample=*, time=21, channel=5, x=*, y=*)"]}}
