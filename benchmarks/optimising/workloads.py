"""Makes inputs for SQLite and Lua. A seed chooses both the data and the mix of operations."""

import random
from pathlib import Path

SYLLABLES = ("ka", "lo", "mi", "ne", "su", "tor", "van", "el", "dri", "pu", "os", "qua")

SCHEMA = """\
CREATE TABLE person(id INTEGER PRIMARY KEY, name TEXT, city INT, balance REAL);
CREATE TABLE sale(id INTEGER PRIMARY KEY, person INT, item TEXT, price INT, note TEXT);
CREATE INDEX person_name ON person(name);
CREATE INDEX person_city ON person(city, balance);
CREATE INDEX sale_person ON sale(person);
"""

STATEMENTS = (
    "INSERT OR REPLACE INTO person VALUES({a}, '{word}', {small}, {b} / 7.0)",
    "INSERT OR REPLACE INTO sale VALUES({b}, {a}, '{word}', {small}, json_object('n', {a}))",
    "INSERT INTO person VALUES({b}, '{word}', {small}, 1) ON CONFLICT DO UPDATE SET balance = 2",
    "UPDATE person SET balance = balance + {small}, name = '{word}' WHERE id = {a}",
    "DELETE FROM sale WHERE person = {a} AND price < {small} / 2",
    "SELECT * FROM person WHERE name >= '{word}' ORDER BY name LIMIT 5",
    "SELECT name, sum(price) FROM person p JOIN sale s ON s.person = p.id"
    " WHERE p.id BETWEEN {a} AND {a} + 20 GROUP BY name ORDER BY 2 DESC, 1",
    "SELECT count(*), max(balance) FROM person WHERE city = {small} AND name LIKE '%an%'",
    "SELECT upper(item), note ->> 'n' FROM sale"
    " WHERE person IN (SELECT id FROM person WHERE name = '{word}' LIMIT 3)",
    "SELECT id, rank() OVER (ORDER BY price) FROM sale WHERE id BETWEEN {a} AND {a} + 8",
)

LUA_TASKS = ("sorting", "strings", "trees", "objects", "coroutines", "compiling", "numbers")


def sql(seed: int, size: int) -> str:
    chance = random.Random(seed)
    weights = [chance.uniform(1, 3) for _ in STATEMENTS]
    lines = [
        statement.format(
            a=chance.randrange(5000),
            b=chance.randrange(5000),
            small=chance.randrange(200),
            word="".join(chance.choices(SYLLABLES, k=3)),
        )
        for statement in chance.choices(STATEMENTS, weights, k=size)
    ]
    return SCHEMA + "".join(f"{line};\n" for line in lines)


def lua(seed: int, size: int) -> str:
    chance = random.Random(seed)
    weights = [chance.uniform(1, 3) for _ in LUA_TASKS]
    tasks = chance.choices(LUA_TASKS, weights, k=size)
    calls = "".join(f"run({task}, {chance.randrange(50, 400)})\n" for task in tasks)
    library = Path(__file__).with_name("tasks.lua").read_text()
    return f"{library}\nmath.randomseed({seed})\n{calls}print(checksum)\n"
