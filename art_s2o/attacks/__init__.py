"""Our attacks. An attack is any callable from (model, x, y) to adversarial x."""

from art_s2o.attacks.gradient import BIM, FGSM, MIFGSM, PGD, Attack, MarginPGD

__all__ = ["BIM", "FGSM", "MIFGSM", "PGD", "Attack", "MarginPGD"]
