"""Tests of the inference methods, against closed forms and quadrature."""
