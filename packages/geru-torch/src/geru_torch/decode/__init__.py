"""Decoding with the arguments of fla and of mamba_ssm, in one launch. The state is updated in place."""

from geru_torch.decode._delta_rule import gated_delta_rule_, kda_
from geru_torch.decode._mamba import selective_state_update_
from geru_torch.decode._transformers import patch_transformers

__all__ = ["gated_delta_rule_", "kda_", "patch_transformers", "selective_state_update_"]
