"""What a sweep's points say together.

`gains` finds the shape of each series' speed-up, `findings` judges each claim on one series or policy, and `claims`
sums those up. `store` keeps a sweep's folder and its table.
"""
