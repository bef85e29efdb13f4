# Writes quantreg_values.csv: R's coefficients and standard errors on the Engel data.
# Run from the repository's root: Rscript tests/inference/quantreg_values.R
library(quantreg)
engel <- read.csv("pqr_cvx/datasets/engel.csv")
engel$w <- 1 + (seq_len(nrow(engel)) - 1) %% 7 / 2
rows <- NULL
for (weighted in c(FALSE, TRUE)) for (tau in c(.1, .25, .5, .75, .9)) {
  fit <- if (weighted) rq(foodexp ~ income, tau, engel, weights = w) else rq(foodexp ~ income, tau, engel)
  for (kind in c("iid", "nid", "ker")) {
    table <- suppressWarnings(coef(summary(fit, se = kind)))
    rows <- rbind(rows, data.frame(
      weighted, quantile = tau, kind = sub("ker", "kernel", kind), term = c("Intercept", "income"),
      estimate = signif(table[, 1], 10), std_error = signif(table[, 2], 10), p_value = signif(table[, 4], 10)
    ))
  }
}
write.csv(rows, "tests/inference/quantreg_values.csv", row.names = FALSE, quote = FALSE)
