"""A platform plugin with which the makers' wheel, which has no CPU kernels, serves on a CPU.

It decodes greedily, and knows no ALiBi, soft cap, attention sink or latent attention. Nothing here touches loading.
"""


def platform():
    return "tests.vllm.cpu.torch_platform.TorchPlatform"
