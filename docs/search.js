// Sphinx's search, with the reference ranked above the manual, and the manual above the notebooks.
var Scorer = {
  objNameMatch: 20,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
  score: ([page, title, , , score]) => {
    if (/^pqr_cvx\.\w+$/.test(title)) return score + 4; // pq.plot, above the methods of that name
    if (/\.(PanelQR|Result)$/.test(page)) return score + 3; // they describe what all models share
    if (page.startsWith("docs/generated/")) return score + 2;
    return page.startsWith("docs/") ? score : score - 4;
  },
};

// A query such as "fit.bootstrap()" is a search for the name after the last dot.
var splitQuery = (query) =>
  query
    .replace(/\b[a-z_]+\.(?=\w)/gi, "")
    .split(/[^\p{Letter}\p{Number}_]+/u)
    .filter(Boolean);
