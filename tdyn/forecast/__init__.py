"""Forecasting a mask from a history and a plan. Both are plain arrays: nothing here can open a checkpoint.

An edge is on when its measured strength is at least the threshold, with no temporal prior, so that no forecaster
shapes its own labels.
"""
