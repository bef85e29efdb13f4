"""Clustering by the cells of two columns is clustering by a column that labels those cells."""

import pytest
from numpy.testing import assert_allclose

import pqr_cvx as pq


@pytest.mark.parametrize("other", ["t", "big"])  # cells that split individuals, and that hold them
def test_cells_give_the_errors_of_a_column_of_their_labels(panel, other):
    data = panel.assign(big=panel.z > 0)
    data["cell"] = data.region + data[other].astype(str)
    fit, cells = pq.PooledLS("y ~ x", data, "id").fit(), f"region:{other}"
    for errors in (fit.asymptotic, lambda cluster: fit.bootstrap(5, cluster=cluster)):
        for ours, column in ((cells, "cell"), ([cells, "kind"], ["cell", "kind"])):
            assert_allclose(errors(cluster=ours).std_errors, errors(cluster=column).std_errors)
    assert f"{data.cell.nunique()} clusters of {cells}" in str(fit.asymptotic(cluster=cells))


def test_a_column_with_a_colon_is_itself_and_a_bad_part_is_named(panel):
    data = panel.assign(**{"region:t": panel.region, "gappy": panel.t.where(panel.t > 0)})
    fit = pq.PooledLS("y ~ x", data, "id").fit()
    assert "4 clusters" in str(fit.asymptotic(cluster="region:t"))
    with pytest.raises(pq.DataError, match="gappy lacks 24"):
        fit.asymptotic(cluster="region:gappy")
    with pytest.raises(pq.DataError, match="no column 'year'"):
        fit.asymptotic(cluster="region:year")
