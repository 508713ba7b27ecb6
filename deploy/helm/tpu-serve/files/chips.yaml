# One entry for each TPU generation:
#   accelerator   GKE's node label
#   fileCacheGiB  the default gcsfuse cache per chip, which adds up to a little under half of a host's memory
#   devices       the number of JAX devices per chip
#   minVersion    the oldest GKE version that supports the chip
#   topologies    the possible numbers of chips per host for each topology, with the default first
v5e:
  accelerator: tpu-v5-lite-podslice
  fileCacheGiB: 20
  devices: 1
  topologies: &flat {1x1: [1], 2x2: [4], 2x4: [8, 4], 4x4: [4], 4x8: [4], 8x8: [4], 8x16: [4], 16x16: [4]}
v5p:
  accelerator: tpu-v5p-slice
  fileCacheGiB: 48
  devices: 1
  topologies: {2x2x1: [4], 2x2x2: [4], 2x2x4: [4], 2x4x4: [4], 4x4x4: [4], 4x4x8: [4], 4x8x8: [4], 8x8x8: [4]}
v6e:
  accelerator: tpu-v6e-slice
  fileCacheGiB: 80
  devices: 1
  topologies: *flat
v7x:
  accelerator: tpu7x
  fileCacheGiB: 112
  devices: 2
  minVersion: 1.34.0-gke.2201000
  topologies: {1x1x1: [1], 2x2x1: [4], 2x2x2: [4], 2x2x4: [4], 2x4x4: [4], 4x4x4: [4], 4x4x8: [4], 4x8x8: [4], 8x8x8: [4]}
