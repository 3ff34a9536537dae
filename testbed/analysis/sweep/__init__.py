"""What a sweep's points say together.

`gains` finds the shape of each series' speed-up, and `claims` judges the study's claims from those. `store` keeps a
sweep's folder and its table.
"""
