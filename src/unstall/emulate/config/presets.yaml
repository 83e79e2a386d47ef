# The bundled workloads, with the figures of MLPerf Storage and of DLIO's common ones.
# `source` is shown by `unstall emulate --list`. The other keys are those of a workload file.

default:
  source: DLIO
  model: {name: default}
  framework: pytorch
  workflow: {generate_data: false, train: true, evaluation: true, profiling: false}
  dataset:
    data_folder: data/default
    format: npz
    num_files_train: 64
    num_samples_per_file: 1
    record_length_bytes: 4096
    num_files_eval: 8
    num_subfolders_train: 2
    num_subfolders_eval: 2
  reader: {data_loader: pytorch, batch_size_eval: 1, batch_size: 4}
  train: {epochs: 10, computation_time: 1.0}
  evaluation: {eval_time: 0.5, epochs_between_evals: 1}
  profiling: {profiler: iostat}

# 3D U-Net

unet3d: &unet3d
  source: DLIO
  model: &unet3d_model {name: unet3d, type: cnn, model_size_bytes: 499153191}
  framework: pytorch
  workflow: &train_and_checkpoint {generate_data: false, train: true, checkpoint: true}
  dataset: &unet3d_dataset
    data_folder: data/unet3d/
    format: npz
    num_files_train: 168
    num_samples_per_file: 1
    record_length_bytes: 146600628
    record_length_bytes_stdev: 68341808
    record_length_bytes_resize: 2097152
  reader: &unet3d_reader {data_loader: pytorch, read_threads: 4, file_shuffle: seed, sample_shuffle: seed, batch_size: 4}
  train: {epochs: 5, computation_time: 1.3604}
  checkpoint: {checkpoint_folder: checkpoints/unet3d, checkpoint_after_epoch: 5, epochs_between_checkpoints: 2}
unet3d_v100: *unet3d
unet3d_a100: &unet3d_a100
  <<: *unet3d
  source: MLPerf Storage
  reader: {<<: *unet3d_reader, batch_size: 7}
  train: {epochs: 5, computation_time: 0.636}
  metric: {au: 0.9}
unet3d_h100:
  <<: *unet3d_a100
  train: {epochs: 5, computation_time: 0.323}
unet3d_b200:
  <<: *unet3d_a100
  workflow: &train_without_checkpoint {generate_data: false, train: true, checkpoint: false}
  dataset: {<<: *unet3d_dataset, num_files_train: 7200}
  train: {epochs: 5, computation_time: 0.162}
unet3d_datagen:
  source: MLPerf Storage
  model: *unet3d_model
  framework: pytorch
  workflow: &generate {generate_data: true, train: false, checkpoint: false}
  dataset: *unet3d_dataset

# ResNet-50

resnet50_tf: &resnet50
  source: DLIO
  model: &resnet50_model {name: resnet50, type: cnn}
  framework: tensorflow
  workflow: &train {generate_data: false, train: true}
  dataset: &resnet50_dataset
    data_folder: data/resnet50
    format: tfrecord
    num_files_train: 1024
    num_samples_per_file: 1251
    record_length_bytes: 114660.07
    record_length_bytes_resize: 150528
  reader: &resnet50_reader {data_loader: tensorflow, read_threads: 8, computation_threads: 8, batch_size: 64}
  train: {computation_time: 0.098}
resnet50_v100:
  <<: *resnet50
  reader: {<<: *resnet50_reader, batch_size_eval: 128}
  train: {epochs: 5, computation_time: 0.195}
resnet50_a100: &resnet50_a100
  <<: *resnet50
  source: MLPerf Storage
  reader: {<<: *resnet50_reader, batch_size: 400}
  train: {epochs: 5, computation_time: 0.435}
  metric: {au: 0.9}
resnet50_h100:
  <<: *resnet50_a100
  train: {epochs: 5, computation_time: 0.224}
resnet50_datagen:
  source: MLPerf Storage
  model: *resnet50_model
  framework: tensorflow
  workflow: *generate
  dataset: *resnet50_dataset

# CosmoFlow

cosmoflow_v100: &cosmoflow
  source: DLIO
  model: {name: cosmoflow, type: CNN}
  framework: tensorflow
  workflow: *train
  dataset: &cosmoflow_dataset
    data_folder: data/cosmoflow
    format: tfrecord
    num_files_train: 524288
    num_samples_per_file: 1
    record_length_bytes: 2828486
    record_length_bytes_stdev: 71311
  reader: &cosmoflow_reader {data_loader: tensorflow, read_threads: 4, batch_size: 1}
  train: {epochs: 5, computation_time: 0.00936}
cosmoflow_a100: &cosmoflow_a100
  <<: *cosmoflow
  source: MLPerf Storage
  model: {name: cosmoflow}
  reader: {<<: *cosmoflow_reader, file_shuffle: seed, sample_shuffle: seed, shuffle_size: 2}
  train: {epochs: 5, computation_time: 0.00551}
  metric: {au: 0.7}
cosmoflow_h100:
  <<: *cosmoflow_a100
  train: {epochs: 5, computation_time: 0.0035}
cosmoflow_datagen:
  source: MLPerf Storage
  model: {name: cosmoflow}
  framework: tensorflow
  workflow: *generate
  dataset: *cosmoflow_dataset

# RetinaNet

retinanet_datagen: &retinanet
  source: MLPerf Storage
  model: {name: retinanet, type: cnn}
  framework: pytorch
  workflow: *generate
  dataset:
    data_folder: data/retinanet/
    format: jpeg
    num_files_train: 1170301
    num_samples_per_file: 1
    record_length_bytes: 322957
retinanet_b200: &retinanet_b200
  <<: *retinanet
  workflow: *train_without_checkpoint
  reader: &retinanet_reader {data_loader: pytorch, read_threads: 8, file_shuffle: seed, sample_shuffle: seed, batch_size: 24}
  train: {epochs: 8, computation_time: 0.04755}
  metric: {au: 0.85}
retinanet_mi355:
  <<: *retinanet_b200
  reader: {<<: *retinanet_reader, batch_size: 32}
  train: {epochs: 8, computation_time: 0.0634}

# FLUX

flux_datagen: &flux
  source: MLPerf Storage
  model: {name: flux}
  framework: pytorch
  workflow: *generate
  dataset:
    data_folder: data/flux/
    format: parquet
    num_files_train: 4296
    num_samples_per_file: 288
    record_length_bytes: 2164832
    compression: none
    parquet:
      columns:
        - {name: t5_encodings, dtype: float32, size: 524328}
        - {name: clip_encodings, dtype: float32, size: 409}
        - {name: mean, dtype: float32, size: 8232}
        - {name: logvar, dtype: float32, size: 8232}
        - {name: timestamp, dtype: float32, size: 7}
flux_b200: &flux_b200
  <<: *flux
  workflow: *train_without_checkpoint
  reader: &flux_reader {data_loader: pytorch, read_threads: 8, file_shuffle: seed, batch_size: 48}
  train: {epochs: 1, computation_time: 1.35}
  metric: {au: 0.9}
flux_mi355:
  <<: *flux_b200
  reader: {<<: *flux_reader, batch_size: 72}
  train: {epochs: 1, computation_time: 2.025}

# BERT

bert_v100:
  source: DLIO
  model: {name: bert, model_size_bytes: 4034713312}
  framework: tensorflow
  workflow: *train_and_checkpoint
  dataset:
    data_folder: data/bert
    format: tfrecord
    num_files_train: 500
    num_samples_per_file: 313532
    record_length_bytes: 2500
    file_prefix: part
  reader:
    data_loader: tensorflow
    read_threads: 1
    computation_threads: 1
    transfer_size: 262144
    file_shuffle: seed
    sample_shuffle: seed
    batch_size: 48
  train: {seed_change_epoch: false, total_training_steps: 1000, computation_time: 0.968}
  checkpoint: {checkpoint_folder: checkpoints/bert, steps_between_checkpoints: 250}

# Llama, which only checkpoints

llama_7b: &llama
  source: DLIO
  model: &llama_model
    name: llama_7b
    type: transformer
    num_layers: 32
    model_datatype: fp16
    optimizer_datatype: fp32
    parallelism: {tensor: 1, pipeline: 1, zero_stage: 1}
    transformer: {vocab_size: 32000, hidden_size: 4096, ffn_hidden_size: 11008, num_attention_heads: 32, num_kv_heads: 32}
  framework: pytorch
  workflow: {generate_data: false, train: false, checkpoint: true}
  checkpoint: &llama_checkpoint
    checkpoint_folder: checkpoints/llama_7b
    time_between_checkpoints: 5
    num_checkpoints_write: 10
    num_checkpoints_read: 10
    fsync: true
llama_7b_zero3:
  <<: *llama
  model: {<<: *llama_model, name: llama_7b_zero3, parallelism: {tensor: 1, pipeline: 1, zero_stage: 3}}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_7b_zero3}
llama_8b_zero3:
  <<: *llama
  model: &llama_8b_model
    <<: *llama_model
    name: llama_8b_zero3
    parallelism: {tensor: 1, pipeline: 1, zero_stage: 3}
    transformer: {vocab_size: 128256, hidden_size: 4096, ffn_hidden_size: 14336, num_attention_heads: 32, num_kv_heads: 8}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_8b_zero3}
llama_70b: &llama_70b
  <<: *llama
  model: &llama_70b_model
    <<: *llama_model
    name: llama_70b
    num_layers: 80
    parallelism: {tensor: 8, pipeline: 4, zero_stage: 1}
    transformer: {vocab_size: 128256, hidden_size: 8192, ffn_hidden_size: 28672, num_attention_heads: 128, num_kv_heads: 8}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_70b}
llama_70b_zero3: &llama_70b_zero3
  <<: *llama_70b
  model: {<<: *llama_70b_model, parallelism: {tensor: 8, pipeline: 1, zero_stage: 3}}
llama_405b: &llama_405b
  <<: *llama
  model:
    <<: *llama_model
    name: llama_405b
    num_layers: 126
    parallelism: {tensor: 8, pipeline: 32, zero_stage: 1}
    transformer: {vocab_size: 128256, hidden_size: 16384, ffn_hidden_size: 53248, num_attention_heads: 128, num_kv_heads: 8}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_405b}
llama_1t: &llama_1t
  <<: *llama
  model:
    <<: *llama_model
    name: llama_1t
    num_layers: 128
    parallelism: {tensor: 8, pipeline: 64, zero_stage: 1}
    transformer: {vocab_size: 128256, hidden_size: 25872, ffn_hidden_size: 98304, num_attention_heads: 192, num_kv_heads: 32}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_1t}
llama3_8b:
  <<: *llama
  source: MLPerf Storage
  model: {<<: *llama_8b_model, name: llama_8b}
  checkpoint: {<<: *llama_checkpoint, checkpoint_folder: checkpoints/llama_8b}
llama3_70b: {<<: *llama_70b_zero3, source: MLPerf Storage}
llama3_405b: {<<: *llama_405b, source: MLPerf Storage}
llama3_1t: {<<: *llama_1t, source: MLPerf Storage}

# DLRM

dlrm:
  source: DLIO
  model: {name: dlrm}
  framework: pytorch
  workflow: *train
  dataset:
    data_folder: data/dlrm
    format: indexed_binary
    num_files_train: 1
    num_samples_per_file: 1024
    record_length_bytes: 671088640
    num_files_eval: 1
  reader: {data_loader: pytorch, sample_shuffle: random, batch_size: 1}
  train: {epochs: 1, computation_time: 0.064296}
dlrm_datagen: &dlrm
  source: MLPerf Storage
  model: {name: dlrm}
  framework: pytorch
  workflow: *generate
  dataset:
    data_folder: data/dlrm/
    format: parquet
    num_files_train: 1024
    num_samples_per_file: 4718592
    record_length_bytes: 761
    compression: none
    parquet:
      row_group_size: 6144
      columns:
        - {name: feature_000, dtype: float16, read: false}
        - {name: feature_001, dtype: float16, read: false}
        - {name: feature_002, dtype: float64, read: false}
        - {name: feature_003, dtype: float64, read: false}
        - {name: feature_004, dtype: float32, read: false}
        - {name: feature_005, dtype: float16, read: false}
        - {name: feature_006, dtype: float32, read: false}
        - {name: feature_007, dtype: int8, read: false}
        - {name: feature_008, dtype: float16, read: false}
        - {name: feature_009, dtype: int8, read: false}
        - {name: feature_010, dtype: float32, read: false}
        - {name: feature_011, dtype: float32, read: true}
        - {name: feature_012, dtype: float64, read: false}
        - {name: feature_013, dtype: float32, read: false}
        - {name: feature_014, dtype: int8, read: false}
        - {name: feature_015, dtype: float16, read: false}
        - {name: feature_016, dtype: float32, read: false}
        - {name: feature_017, dtype: float32, read: true}
        - {name: feature_018, dtype: float32, read: true}
        - {name: feature_019, dtype: float16, read: false}
        - {name: feature_020, dtype: float64, read: true}
        - {name: feature_021, dtype: float64, read: false}
        - {name: feature_022, dtype: float64, read: false}
        - {name: feature_023, dtype: float64, read: false}
        - {name: feature_024, dtype: float16, read: false}
        - {name: feature_025, dtype: float32, read: true}
        - {name: feature_026, dtype: float32, read: false}
        - {name: feature_027, dtype: float16, read: false}
        - {name: feature_028, dtype: float16, read: false}
        - {name: feature_029, dtype: float32, read: false}
        - {name: feature_030, dtype: float64, read: false}
        - {name: feature_031, dtype: float32, read: true}
        - {name: feature_032, dtype: float64, read: false}
        - {name: feature_033, dtype: float32, read: false}
        - {name: feature_034, dtype: float16, read: false}
        - {name: feature_035, dtype: float16, read: false}
        - {name: feature_036, dtype: float64, read: false}
        - {name: feature_037, dtype: int8, read: false}
        - {name: feature_038, dtype: int8, read: false}
        - {name: feature_039, dtype: int8, read: false}
        - {name: feature_040, dtype: float16, read: false}
        - {name: feature_041, dtype: float32, read: true}
        - {name: feature_042, dtype: float16, read: false}
        - {name: feature_043, dtype: float32, read: true}
        - {name: feature_044, dtype: float64, read: false}
        - {name: feature_045, dtype: int8, read: false}
        - {name: feature_046, dtype: float64, read: false}
        - {name: feature_047, dtype: float64, read: false}
        - {name: feature_048, dtype: float64, read: false}
        - {name: feature_049, dtype: float32, read: true}
        - {name: feature_050, dtype: float32, read: false}
        - {name: feature_051, dtype: int8, read: false}
        - {name: feature_052, dtype: int8, read: false}
        - {name: feature_053, dtype: float32, read: true}
        - {name: feature_054, dtype: float32, read: false}
        - {name: feature_055, dtype: float32, read: false}
        - {name: feature_056, dtype: int8, read: false}
        - {name: feature_057, dtype: float32, read: false}
        - {name: feature_058, dtype: float16, read: true}
        - {name: feature_059, dtype: float32, read: true}
        - {name: feature_060, dtype: float64, read: false}
        - {name: feature_061, dtype: float16, read: false}
        - {name: feature_062, dtype: float64, read: false}
        - {name: feature_063, dtype: int8, read: false}
        - {name: feature_064, dtype: float32, read: false}
        - {name: feature_065, dtype: float16, read: false}
        - {name: feature_066, dtype: int8, read: false}
        - {name: feature_067, dtype: float32, read: true}
        - {name: feature_068, dtype: float16, read: true}
        - {name: feature_069, dtype: float32, read: false}
        - {name: feature_070, dtype: float16, read: false}
        - {name: feature_071, dtype: float32, read: true}
        - {name: feature_072, dtype: float16, read: false}
        - {name: feature_073, dtype: float32, read: false}
        - {name: feature_074, dtype: float32, read: true}
        - {name: feature_075, dtype: float64, read: true}
        - {name: feature_076, dtype: float16, read: false}
        - {name: feature_077, dtype: int8, read: false}
        - {name: feature_078, dtype: float32, read: false}
        - {name: feature_079, dtype: float64, read: false}
        - {name: feature_080, dtype: int8, read: false}
        - {name: feature_081, dtype: int8, read: false}
        - {name: feature_082, dtype: float32, read: false}
        - {name: feature_083, dtype: float32, read: false}
        - {name: feature_084, dtype: float16, read: false}
        - {name: feature_085, dtype: int8, read: false}
        - {name: feature_086, dtype: float16, read: false}
        - {name: feature_087, dtype: int8, read: false}
        - {name: feature_088, dtype: float32, read: true}
        - {name: feature_089, dtype: int8, read: false}
        - {name: feature_090, dtype: float32, read: true}
        - {name: feature_091, dtype: float32, read: true}
        - {name: feature_092, dtype: float16, read: true}
        - {name: feature_093, dtype: float32, read: true}
        - {name: feature_094, dtype: float64, read: true}
        - {name: feature_095, dtype: float64, read: false}
        - {name: feature_096, dtype: float32, read: true}
        - {name: feature_097, dtype: float16, read: true}
        - {name: feature_098, dtype: int8, read: false}
        - {name: feature_099, dtype: float16, read: false}
        - {name: feature_100, dtype: float16, read: false}
        - {name: feature_101, dtype: float64, read: false}
        - {name: feature_102, dtype: float16, read: false}
        - {name: feature_103, dtype: float32, read: false}
        - {name: feature_104, dtype: float64, read: false}
        - {name: feature_105, dtype: float16, read: false}
        - {name: feature_106, dtype: float16, read: false}
        - {name: feature_107, dtype: float32, read: false}
        - {name: feature_108, dtype: float64, read: false}
        - {name: feature_109, dtype: float32, read: false}
        - {name: feature_110, dtype: float64, read: false}
        - {name: feature_111, dtype: float64, read: false}
        - {name: feature_112, dtype: int8, read: false}
        - {name: feature_113, dtype: float16, read: false}
        - {name: feature_114, dtype: float16, read: false}
        - {name: feature_115, dtype: int8, read: false}
        - {name: feature_116, dtype: int8, read: true}
        - {name: feature_117, dtype: float64, read: true}
        - {name: feature_118, dtype: float32, read: false}
        - {name: feature_119, dtype: int8, read: false}
        - {name: feature_120, dtype: float16, read: false}
        - {name: feature_121, dtype: float16, read: false}
        - {name: feature_122, dtype: int8, read: false}
        - {name: feature_123, dtype: int8, read: false}
        - {name: feature_124, dtype: int8, read: false}
        - {name: feature_125, dtype: float16, read: false}
        - {name: feature_126, dtype: int8, read: false}
        - {name: feature_127, dtype: int8, read: false}
        - {name: feature_128, dtype: float32, read: false}
        - {name: feature_129, dtype: int8, read: false}
        - {name: feature_130, dtype: float16, read: false}
        - {name: feature_131, dtype: float32, read: false}
        - {name: feature_132, dtype: float64, read: false}
        - {name: feature_133, dtype: float16, read: false}
        - {name: feature_134, dtype: float16, read: false}
        - {name: feature_135, dtype: float64, read: false}
        - {name: feature_136, dtype: float16, read: false}
        - {name: feature_137, dtype: float32, read: true}
        - {name: feature_138, dtype: float64, read: false}
        - {name: feature_139, dtype: float64, read: false}
        - {name: feature_140, dtype: float16, read: false}
        - {name: feature_141, dtype: float32, read: true}
        - {name: feature_142, dtype: int8, read: false}
        - {name: feature_143, dtype: int8, read: false}
        - {name: feature_144, dtype: float64, read: false}
        - {name: feature_145, dtype: float32, read: false}
        - {name: feature_146, dtype: float64, read: false}
        - {name: feature_147, dtype: float32, read: true}
        - {name: feature_148, dtype: float64, read: false}
        - {name: feature_149, dtype: float64, read: false}
        - {name: feature_150, dtype: int8, read: false}
        - {name: feature_151, dtype: int8, read: false}
        - {name: feature_152, dtype: int8, read: false}
        - {name: feature_153, dtype: float64, read: false}
        - {name: feature_154, dtype: float64, read: true}
        - {name: feature_155, dtype: float32, read: true}
        - {name: feature_156, dtype: float32, read: false}
        - {name: feature_157, dtype: int8, read: false}
        - {name: feature_158, dtype: float32, read: true}
        - {name: feature_159, dtype: float16, read: false}
        - {name: feature_160, dtype: float32, read: true}
        - {name: feature_161, dtype: float16, read: false}
        - {name: feature_162, dtype: float32, read: true}
        - {name: feature_163, dtype: float16, read: false}
        - {name: feature_164, dtype: float64, read: false}
        - {name: feature_165, dtype: float16, read: false}
        - {name: feature_166, dtype: float64, read: false}
        - {name: feature_167, dtype: float16, read: false}
        - {name: feature_168, dtype: float32, read: false}
        - {name: feature_169, dtype: int8, read: true}
        - {name: feature_170, dtype: float64, read: false}
        - {name: feature_171, dtype: float16, read: false}
        - {name: feature_172, dtype: int8, read: false}
        - {name: feature_173, dtype: float64, read: false}
        - {name: feature_174, dtype: int8, read: false}
        - {name: feature_175, dtype: int8, read: false}
        - {name: feature_176, dtype: int8, read: false}
        - {name: feature_177, dtype: int8, read: false}
        - {name: feature_178, dtype: float16, read: false}
        - {name: feature_179, dtype: float16, read: false}
        - {name: feature_180, dtype: int8, read: true}
        - {name: feature_181, dtype: float64, read: false}
        - {name: feature_182, dtype: float64, read: false}
        - {name: feature_183, dtype: float64, read: false}
        - {name: feature_184, dtype: float16, read: false}
        - {name: feature_185, dtype: float64, read: false}
        - {name: feature_186, dtype: int8, read: true}
        - {name: feature_187, dtype: int8, read: false}
        - {name: feature_188, dtype: float16, read: false}
        - {name: feature_189, dtype: float32, read: true}
        - {name: feature_190, dtype: float64, read: false}
        - {name: feature_191, dtype: int8, read: false}
        - {name: feature_192, dtype: float64, read: false}
        - {name: feature_193, dtype: float32, read: false}
        - {name: feature_194, dtype: float64, read: false}
        - {name: feature_195, dtype: float32, read: true}
        - {name: feature_196, dtype: float32, read: false}
        - {name: feature_197, dtype: float64, read: false}
        - {name: feature_198, dtype: float64, read: false}
        - {name: feature_199, dtype: float16, read: false}
dlrm_b200: &dlrm_b200
  <<: *dlrm
  workflow: *train_without_checkpoint
  reader: {data_loader: pytorch, read_threads: 4, file_shuffle: seed, prefetch_size: 2, batch_size: 16384}
  train: {epochs: 1, computation_time: 0.000375}
  metric: {au: 0.7}
dlrm_mi355:
  <<: *dlrm_b200
  train: {epochs: 1, computation_time: 0.0005625}
