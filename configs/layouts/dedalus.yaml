# A file handler's sets. Their dimensions are labelled, and the points of each axis are attached to it.
dedalus:
  when: {arrays: [scales/sim_time, tasks/*]}
  join: time
  time: scales/sim_time
  labelled: true
