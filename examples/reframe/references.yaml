# The references by partition, number of nodes and buffers. Each is [reference, lower, upper, unit], where the bounds are
# fractions of the reference.
# The values are placeholders. Take yours from `reframe --performance-report` on healthy nodes.
# A check that has no entry here only reports its result, unless you pass `-S require_reference=true`.
FerryLatency:
  $index: [$partition, nodes, buffers]
  example:gpu:
    1:
      HH: {latency: [0.3, null, 0.2, us]}
      DH: {latency: [4.5, null, 0.2, us]}
      DD: {latency: [5.0, null, 0.2, us]}
    2:
      HH: {latency: [2.0, null, 0.2, us]}
      DH: {latency: [4.0, null, 0.2, us]}
      DD: {latency: [5.0, null, 0.2, us]}

FerryBandwidth:
  $index: [$partition, nodes, buffers]
  example:gpu:
    1:
      HH: {bandwidth: [20000, -0.1, null, MB/s]}
      DH: {bandwidth: [50000, -0.1, null, MB/s]}
      DD: {bandwidth: [300000, -0.1, null, MB/s]}
    2:
      HH: {bandwidth: [23000, -0.1, null, MB/s]}
      DH: {bandwidth: [20000, -0.1, null, MB/s]}
      DD: {bandwidth: [20000, -0.1, null, MB/s]}
