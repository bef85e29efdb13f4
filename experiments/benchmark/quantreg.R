# Times one of quantreg's solvers or conquer, and nothing else, on problems that quantreg.py writes to a folder.
# Prints the seconds and the objective of each problem.
suppressMessages({
  library(quantreg)
  library(Matrix)
})
folder <- commandArgs(TRUE)[1]
method <- commandArgs(TRUE)[2]

read_matrix <- function(name) {
  connection <- file(file.path(folder, name), "rb")
  on.exit(close(connection))
  shape <- readBin(connection, "double", 2)
  matrix(readBin(connection, "double", prod(shape)), shape[1])
}

fastest <- function(repeats, solve) {
  best <- Inf
  for (i in seq_len(repeats)) {
    start <- Sys.time()
    fit <- suppressWarnings(solve())
    best <- min(best, as.numeric(Sys.time() - start, units = "secs"))
  }
  list(seconds = best, coefficients = as.vector(fit$coefficients))
}

check_loss <- function(residuals, tau) sum(residuals * (tau - (residuals < 0)))

# One block of rows for each quantile, then one median row for each effect: |2 lam a| / 2.
panel <- function(y, X, id, firm, lam, repeats, K) {
  taus <- if (K == 1) 0.5 else c(0.25, 0.5, 0.75)
  w <- if (K == 1) 1 else c(0.25, 0.5, 0.25)
  X <- cbind(Matrix(X, sparse = TRUE), sparseMatrix(seq_along(y), firm, x = 1)[, -1, drop = FALSE])
  n <- max(id)
  dummies <- sparseMatrix(seq_along(y), id, x = 1)
  design <- rbind(
    cbind(kronecker(Diagonal(x = w), X), kronecker(w, dummies)),
    cbind(Matrix(0, n, K * ncol(X), sparse = TRUE), Diagonal(n, 2 * lam))
  )
  rows <- as(as(design, "CsparseMatrix"), "RsparseMatrix")
  csr <- new("matrix.csr", ra = rows@x, ja = rows@j + 1L, ia = rows@p + 1L, dimension = dim(rows))
  tau <- c(rep(taus, each = length(y)), rep(0.5, n))
  outcome <- c(w %x% y, rep(0, n))
  rhs <- as.vector(crossprod(design, 1 - tau))
  # The default work space is too small for a wide design.
  workspace <- 6 * ncol(design) + (K * ncol(X))^2
  control <- list(tmpmax = workspace, nnzlmax = 4 * length(rows@x) + workspace, nsubmax = 4 * length(rows@x) + workspace)
  fit <- fastest(repeats, function() rq.fit.sfn(csr, outcome, rhs = rhs, control = control))
  c(fit$seconds, check_loss(outcome - as.vector(design %*% fit$coefficients), tau))
}

pooled <- function(y, X, repeats, count) {
  taus <- if (method == "pfnb") seq_len(count) / (count + 1) else 0.5
  slopes <- X[, -1, drop = FALSE]
  fit <- fastest(repeats, switch(method,
    pfn = function() rq.fit(X, y, tau = 0.5, method = "pfn"),
    pfnb = function() rq.fit.pfnb(X, y, taus),
    conquer = function() list(coefficients = conquer::conquer(slopes, y)$coeff),
    boot.rq = function() list(coefficients = boot.rq(X, y, R = count)$B[1, ])
  ))
  residuals <- y - X %*% matrix(fit$coefficients, ncol(X))
  c(fit$seconds, check_loss(residuals, rep(taus, each = length(y))) / length(taus))
}

set.seed(1)
problems <- read_matrix("problems") # the data's number, lambda, repeats, and quantiles or draws
for (k in seq_len(nrow(problems))) {
  data <- read_matrix(problems[k, 1]) # id, firm, y, X
  X <- data[, -(1:3), drop = FALSE]
  result <- if (method == "sfn") {
    panel(data[, 3], X, data[, 1], data[, 2], problems[k, 2], problems[k, 3], problems[k, 4])
  } else {
    pooled(data[, 3], X, problems[k, 3], problems[k, 4])
  }
  cat(sprintf("%.17g", result), "\n")
}
