"""Where art_s2o meets ART, torchattacks, AutoAttack, timm and RobustBench."""
