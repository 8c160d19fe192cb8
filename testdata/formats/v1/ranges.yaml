version: 1
bucket_cfg:
  prompt_bs_bucket_cfg: {min: 1, step: 2, max: 2}
  prompt_seq_bucket_cfg: {min: 128, step: 128, max: 256}
  decode_bs_bucket_cfg: {min: 4, step: 4, max: 8}
  decode_block_bucket_cfg: {min: 128, step: 128, max: 128}
