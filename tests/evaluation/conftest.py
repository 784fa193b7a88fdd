from tiny_models import tiny_gpt2  # noqa: F401
from toy import skip_optimization  # noqa: F401
