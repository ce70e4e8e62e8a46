"""Stages from tensors to tensors."""
