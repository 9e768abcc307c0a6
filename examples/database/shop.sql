CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT NOT NULL);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL REFERENCES customers, dollars REAL NOT NULL);

INSERT INTO customers VALUES (1, 'Ann', 'Bergen'), (2, 'Bashir', 'Cairo'), (3, 'Chloé', 'Paris');
INSERT INTO orders VALUES (1, 1, 40), (2, 2, 120.5), (3, 2, 15), (4, 3, 99), (5, 1, 12.25);
