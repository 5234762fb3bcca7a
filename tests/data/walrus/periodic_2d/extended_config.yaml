model:
  _target_: walrus.models.IsotropicModel
  encoder:
    activation: {_target_: torch.nn.SiLU}
    base_kernel_size3d:
    - [8, 4]
    - [8, 4]
    - [8, 4]
    learned_pad: true
    _target_: walrus.models.encoders.vstride_encoder.SpaceBagAdaptiveDVstrideEncoder
    variable_downsample: true
    variable_deterministic_ds: true
  decoder:
    activation: {_target_: torch.nn.SiLU}
    base_kernel_size3d:
    - [8, 4]
    - [8, 4]
    - [8, 4]
    learned_pad: true
    _target_: walrus.models.decoders.vstride_decoder.AdaptiveDVstrideDecoder
  processor:
    _target_: walrus.models.spatiotemporal_blocks.space_time_split.SpaceTimeSplitBlock
    space_mixing: {_target_: walrus.models.spatial_blocks.full_attention.FullAttention, num_heads: 2, mlp_dim: null}
    time_mixing: {_target_: walrus.models.temporal_blocks.axial_time_attention.AxialTimeAttention, num_heads: 2, bias_type: rel}
    channel_mixing: {_target_: torch.nn.Identity}
  norm_layer: {_target_: walrus.models.shared_utils.normalization.RMSGroupNorm}
  hidden_dim: 40
  intermediate_dim: 4
  processor_blocks: 2
  drop_path: 0.0
  input_field_drop: 0.0
  max_d: 3
  jitter_patches: false
  use_periodic_fixed_jitter: true
  causal_in_time: true
  include_d: [2, 3]
  override_dimensionality: 0
trainer:
  revin: {_target_: walrus.trainer.normalization_strat.SamplewiseRevNormalization}
  prediction_type: delta
data:
  field_index_map_override: {closed_boundary: 0, open_boundary: 1, bias_correction: 2, tracer: 3, velocity_y: 4, velocity_x: 5,
    velocity_z: 6, pressure: 7, density: 8}
  module_parameters:
    n_steps_input: 6
    min_dt_stride: 1
    well_dataset_info:
      synthetic_periodic_2d: {}
finetuning_mods: {}
