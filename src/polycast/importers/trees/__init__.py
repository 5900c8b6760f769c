"""Tree ensembles of XGBoost, LightGBM, scikit-learn and ONNX, as one table of nodes."""
