"""The recurrent layers: a short convolution and the gated delta rule, on paged states."""
