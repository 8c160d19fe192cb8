version: 2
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
checksum: e3209be5
