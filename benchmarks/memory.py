"""Compiles every kind of batch for an H100, with no GPU, and prints the memory that it needs.

It needs JAX's CUDA plugin: `pip install "jax[cuda13]"`.
"""

import jax
from batches import BATCHES, COUNT, traced_for
from jax.experimental import topologies
from timing import is_chosen, once, shown

# NVIDIA's published figures for the H100 SXM, in the form that XLA reads.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    print(f"| Batch | Compiles in | Memory for {COUNT:,} items |\n|---|---|---|")
    for name in filter(is_chosen, BATCHES):
        seconds, program = once(traced_for(name, topology.devices[0]).lower().compile)
        usage = program.memory_analysis()
        total = usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes
        print(f"| {name} | {shown(seconds)} | {total / 1e9:.3g} GB |", flush=True)
