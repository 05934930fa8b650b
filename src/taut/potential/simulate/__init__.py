"""Run molecular dynamics and structure relaxation on one machine."""
