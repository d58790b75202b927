from decimal import Decimal, localcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain_client.chain.amounts import MAX_UNITS, format_amount, parse_amount, to_decimal
from chain_client.errors import UserError


@pytest.mark.parametrize(
    ("amount", "decimals", "units"),
    [
        ("12.5", 6, 12_500_000),
        (" 12.5\r\n", 6, 12_500_000),
        (".5", 1, 5),
        ("5.", 0, 5),
        ("007", 0, 7),
        ("1.2300000000", 2, 123),
        ("0.000001", 6, 1),
        ("9007199254.740993", 6, 2**53 + 1),  # the first that a float cannot hold
        ("18446744073709.551615", 6, MAX_UNITS),
        (12, 6, 12_000_000),
        (Decimal("1E-9"), 9, 1),
        (Decimal("1E+3"), 0, 1000),
    ],
)
def test_amounts_are_exact(amount, decimals, units):
    with localcontext(prec=3):
        assert parse_amount(amount, decimals) == units


@pytest.mark.parametrize(
    ("amount", "message"),
    [
        *((text, "a comma can mean") for text in ("1,000", "12,5", "1,000.50")),
        *((text, "without an exponent") for text in ("1e3", "1E-3", "1e999999999")),
        *(
            (text, "only the digits 0 to 9")
            for text in ("1_000", "1 000", "\u0661\u0662", "\uff11", "+1", "$5", "0x10", "1.2.3", ".", "")
        ),
        *((text, "only the digits") for text in ("nan", "inf", "--1", "\u22121")),
        *((amount, "negative") for amount in ("-1", "-0.5", -1)),
        *((amount, "zero") for amount in ("0", "0.000", "-0", 0)),
        *((amount, "at most 6 decimals") for amount in ("0.0000001", "1.0000005", Decimal("1E-999999999"))),
        *(
            (amount, "give at most 18446744073709.551615")
            for amount in ("18446744073709.551616", "9" * 200, Decimal("1E+999999999"))
        ),
        *((Decimal(name), "not an amount") for name in ("NaN", "sNaN", "Infinity")),
        ("1" * 10_000, "10000 characters"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_anything_doubtful_is_refused(amount, message):
    with pytest.raises(UserError, match=message):
        parse_amount(amount, 6)


@pytest.mark.parametrize("amount", [12.5, 1.0, True, None])
def test_inexact_types_are_refused(amount):
    with pytest.raises(TypeError, match="must be exact"):
        parse_amount(amount, 6)


def test_zero_is_allowed_only_on_request():
    assert parse_amount("0.0000000000", 6, allow_zero=True) == 0
    with pytest.raises(UserError, match="negative; give 0 or more"):
        parse_amount("-1", 6, allow_zero=True)


def test_a_pasted_key_is_not_repeated():
    with pytest.raises(UserError, match=r"^that is not an amount"):
        parse_amount("5Kd" * 29, 6)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, MAX_UNITS), st.integers(0, 255))
def test_what_is_shown_reads_back(units, decimals):
    for shown in (format_amount(units, decimals), to_decimal(units, decimals)):
        assert parse_amount(shown, decimals, allow_zero=True) == units
