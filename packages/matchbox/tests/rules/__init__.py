"""Tests of the rules. This is a package so that its tests can import `harness` and the cases."""
