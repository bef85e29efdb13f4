"""From a panel to an estimate: what an estimate and a method are, and the convex fit."""
