"""`trtstack bench --profile`: the time of each operation, beside its roofline."""
