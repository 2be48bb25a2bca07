-- Fills, indexes, joins, groups and updates a table of @rows rows.
CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, amount REAL, note TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < @rows)
INSERT INTO orders SELECT i, i * 7919 % 50021, i * 31 % 977 / 7.0, printf('%x note %d', i * 40503, i % 13) FROM n;
CREATE INDEX by_customer ON orders(customer);
CREATE INDEX by_note ON orders(note);
SELECT count(*), round(sum(total)) FROM (SELECT sum(amount) AS total FROM orders GROUP BY customer);
SELECT count(*) FROM orders a JOIN orders b ON b.id = a.customer WHERE a.amount > b.amount;
SELECT count(*) FROM orders WHERE note LIKE '%a%note 1%';
UPDATE orders SET note = upper(note), amount = amount + 1 WHERE id % 3 = 0;
SELECT max(rank) FROM (SELECT rank() OVER (PARTITION BY id % 100 ORDER BY amount) AS rank FROM orders);
