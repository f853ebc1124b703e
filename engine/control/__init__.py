"""The control folder, through which `specrl rollout` and `specrl train --attach` steer running servers."""
