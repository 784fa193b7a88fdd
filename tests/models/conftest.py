from tiny_models import tiny_gpt2, tiny_llama  # noqa: F401
from toy import skip_optimization  # noqa: F401
