-- Any change to this file makes every index rebuild itself. So does one to this number, which is
-- to be raised when a summary or its terms change: 2.

-- One row for each run that has started. Its id is the sequence of its run.started.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    -- Its ranks in the orders of those names.
    cost INTEGER, took INTEGER,
    -- In nanoseconds. ended is 0 until it has.
    time INTEGER, ended INTEGER,
    input_tokens INTEGER, output_tokens INTEGER, cached INTEGER, cache_write INTEGER,
    dollars REAL, estimated INTEGER, estimated_input INTEGER,
    parent TEXT, run TEXT UNIQUE, agent TEXT, session TEXT, status TEXT,
    steps INTEGER, unknown_calls INTEGER, shortened INTEGER,
    -- The fields that most runs lack, as JSON.
    rare TEXT,
    input TEXT
);
CREATE INDEX by_cost ON runs (cost, id);
CREATE INDEX by_took ON runs (took, id);

-- Which runs have each term. Every filter but those of time is a search here, so that any mix of
-- them is fast with no index of its own.
CREATE VIRTUAL TABLE terms USING fts5(list, content='', contentless_delete=1, detail=none, tokenize=ascii);

-- The range of times in each span of ids. Times follow ids closely, but each writer has its own clock.
CREATE TABLE spans (span INTEGER PRIMARY KEY, earliest INTEGER, latest INTEGER);

-- The agents that have had a run, for a filter's patterns to be matched against.
CREATE TABLE agents (name TEXT PRIMARY KEY) WITHOUT ROWID;

-- The summary of each run that has not ended, for its next event to be folded into.
CREATE TABLE unended (id INTEGER PRIMARY KEY, summary BLOB);

-- The calls that wait, in the list of approvals or that of one kind of answer. id is their run's, and facets has its terms between spaces.
CREATE TABLE approvals (list TEXT, cursor TEXT UNIQUE, id INTEGER, facets TEXT, approval BLOB);
CREATE INDEX by_list ON approvals (list, cursor);
CREATE INDEX by_run ON approvals (id);

-- One row: how far the store has been read, as JSON.
CREATE TABLE checkpoint (checkpoint BLOB);
INSERT INTO checkpoint VALUES ('{}');
