version: 1
engine: vllm-gaudi
model: example/tiny
limits: {max_num_seqs: 8, max_num_batched_tokens: 2048, max_model_len: 8192, block_size: 128, kv_blocks: 512, max_prefill_batch: 2, contiguous_pa: true}
planned: true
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
