from toy import skip_optimization  # noqa: F401
