"""Rewriting an Anchor 0.30 IDL in the older format, the only one that anchorpy 0.21 reads."""

from chain_client.idl.document import Idl, Json, is_named


def to_legacy(idl: Idl) -> Json:
    """Zero-copy accounts are left out, with the types that only they use: anchorpy is too slow for them."""
    content = idl.content
    types = _Types(idl)
    instructions = [
        {
            "name": instruction["name"],
            "accounts": [_account(account) for account in instruction["accounts"]],
            "args": [types.field(argument) for argument in instruction["args"]],
        }
        for instruction in content["instructions"]
    ]
    accounts = [
        types.definition(account["name"])
        for account in content["accounts"]
        if idl.types[account["name"]].get("serialization", "borsh") == "borsh"
    ]
    return {
        "name": content["metadata"]["name"],
        "version": content["metadata"]["version"],
        "instructions": instructions,
        "accounts": accounts,
        "types": list(types.used.values()),
        "errors": content["errors"],
    }


def _account(account: Json) -> Json:
    return {
        "name": account["name"],
        "isMut": account.get("writable", False),
        "isSigner": account.get("signer", False),
    }


class _Types:
    """Converts types, and collects the definitions that they refer to."""

    def __init__(self, idl: Idl) -> None:
        self._idl = idl
        self.used: dict[str, Json] = {}

    def field(self, field: Json) -> Json:
        if is_named(field):
            return {"name": field["name"], "type": self._reference(field["type"])}
        return self._reference(field)

    def definition(self, name: str) -> Json:
        body = self._idl.definition(name)
        if body["kind"] == "struct":
            members = {"fields": [self.field(field) for field in body.get("fields", [])]}
        else:
            members = {"variants": [self._variant(variant) for variant in body["variants"]]}
        return {"name": name, "type": {"kind": body["kind"], **members}}

    def _variant(self, variant: Json) -> Json:
        fields = [self.field(field) for field in variant.get("fields", [])]
        return {"name": variant["name"], "fields": fields or None}

    def _reference(self, kind: Json) -> Json:
        match kind:
            case "pubkey":
                return "publicKey"
            case {"option": inner}:
                return {"option": self._reference(inner)}
            case {"vec": inner}:
                return {"vec": self._reference(inner)}
            case {"array": [inner, length]}:
                return {"array": [self._reference(inner), length]}
            case {"defined": {"name": name}}:
                if alias := self._idl.definition(name).get("alias"):
                    return self._reference(alias)
                if name not in self.used:
                    self.used[name] = self.definition(name)
                return {"defined": name}
        return kind
