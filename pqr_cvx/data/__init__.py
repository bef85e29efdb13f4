"""The one entrance for data: a user's frame becomes a validated, labelled and scaled panel."""
