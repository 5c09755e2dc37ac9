task: sums.py:Sums
data: {val_data: rows.csv}
