version: 2
engine: vllm-gaudi
engine_version: "0.26"
model: example/tiny
device: example device
limits: {max_num_seqs: 8, max_num_batched_tokens: 2048, max_model_len: 8192, block_size: 128, kv_blocks: 512, max_prefill_batch: 2, contiguous_pa: true}
planned: true
max_slowdown: 2.5
bucket_cfg:
  prompt_bs_bucket_cfg: {min: 1, step: 2, max: 2}
  prompt_seq_bucket_cfg: {min: 128, step: 128, max: 256}
  decode_bs_bucket_cfg: {min: 4, step: 4, max: 8}
  decode_block_bucket_cfg: {min: 128, step: 128, max: 128}
buckets:
  prefill:
    - [1, 512]
    - [1, 2048, 64]
  decode:
    - [8, 128]
added_for_safety: {prefill: [[1, 2048, 64]], decode: []}
cost:
  name: 'example: made-up figures'
  assumed: true
  step_ms:
    prefill:
      - {feature: fixed, rate: 4}
      - {feature: tokens, above: 256, rate: 0.05}
      - {feature: attention, rate: 2.5e-06}
    decode:
      - {feature: fixed, rate: 8}
      - {feature: sequences, rate: 0.02}
      - {feature: context, rate: 6.25e-05}
  compile_seconds:
    prefill:
      - {feature: fixed, rate: 2}
    decode:
      - {feature: fixed, rate: 0.5}
  memory_bytes:
    prefill:
      - {feature: tokens, rate: 4096}
    decode:
      - {feature: fixed, rate: 3e+06}
  measured:
    - {phase: decode, batch_size: 8, query_len: 1, blocks: 128, ms: 8.25}
own_list:
  settings: xbd3d3770
  prefill:
    - (1, 512, 0)
    - (1, 2048, [0, 64])
  decode:
    - ([4, 8], 1, range(64, 513, 64))
checksum: 94649aa3
