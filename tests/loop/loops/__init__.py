"""Training loops for `amp-parity loop`. Every public function of a module here is one."""
