# The channels that Poseidon's loaders give the network, in order: each with its mean and deviation. `absent` ones are
# not in the files, and have one value everywhere. `optional` ones are taken by a network with that many more inputs.
NS*:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [0, 0.185]}
  absent: {density: {value: 1}, pressure: {value: 0, held: true}}
  optional: {tracer: [0.19586183, 0.37]}
CE-RP:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [0.215, 0.185]}
CE-CRP:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [0.553, 0.185]}
CE-KH:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [1.0, 0.185]}
CE-Gauss:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [2.513, 0.185]}
CE-RPUI:
  channels: {density: [0.80, 0.31], velocity_x: [0, 0.391], velocity_y: [0, 0.356], pressure: [1.33, 0.185]}
CE-RM:
  channels:
    density: [1.1964245, 0.5543239]
    velocity_x: [-7.164812e-06, 0.24304213]
    velocity_y: [2.8968952e-06, 0.2430597]
    pressure: [1.5648036, 0.89639103]
GCE-RT:
  channels:
    density: [0.8970493, 0.12857835]
    velocity_x: [4.0316996e-13, 0.014896976]
    velocity_y: [-1.3858967e-13, 0.014896975]
    pressure: [0.7133829, 0.21293919]
    gravity: [-1.7055787, 0.40131348]
Wave-Layer:
  channels: {u: [0.03467443221585092, 0.10442421752963911], c: [3498.5644380917424, 647.843958567462]}
Wave-Gauss:
  channels: {u: [0.0334376316, 0.1171879068], c: [2618.4593933, 601.51658913]}
ACE:
  channels: {u: [0.002484262, 0.65351176]}
