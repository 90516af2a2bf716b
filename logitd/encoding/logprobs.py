"""Every shape that logprobs take in a reply."""

import io
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pybase64

from logitd.encoding.rows import Layout, PackedArray, RowList, TokenTable
from logitd.engine.scores import ScoreRows
from logitd.frontend.outputs import CompletionOutput

Json = dict[str, Any]

_layout = cache(Layout)
_ID_AS_TOKEN = '"token_id:$id"'
_IDS, _VALUES = Layout("$id", blank=None), Layout("$value")
_RANKS, _ENTROPIES = Layout("$rank"), Layout("$entropy")
_ID_LISTS, _VALUE_LISTS = Layout("[", "$id", "]"), Layout("[", "$value", "]")


@dataclass(slots=True)
class LogprobWriter:
    """Turns score rows into reply values, in the way that one request asked for."""

    table: TokenTable
    packed: bool = False
    decode: bool = True  # include_logprobs_decode_token
    ids_as_tokens: bool = False  # return_tokens_as_token_ids
    with_ids: bool = False  # return_token_ids
    entropy: bool = False

    def prompt(self, rows: ScoreRows | None) -> RowList | Json | None:
        if rows is None:
            return None
        if self.packed:
            return self.arrays(rows)
        token = self._token() if self.decode else "null"
        entry = f'"$id":{{"logprob":$value,"rank":$rank,"decoded_token":{token}}}'
        return RowList(self.table, _layout("{" + entry, entry, "}", key="id"), rows)

    def completion(self, rows: ScoreRows | None, text_offsets: list[int]) -> Json | None:
        if rows is None or self.packed:
            return None if rows is None else self.arrays(rows)
        entry = self._token() + ":$value"
        maps = _layout("{" + entry, entry, "}", key="id" if self.ids_as_tokens else "token")
        logprobs = {
            "tokens": self.tokens(rows),
            "token_logprobs": RowList(self.table, _VALUES, rows),
            "top_logprobs": RowList(self.table, maps, rows),
            "text_offset": text_offsets,
        }
        if self.entropy:
            logprobs["entropy"] = RowList(self.table, _ENTROPIES, rows)
        return logprobs

    def chat(self, rows: ScoreRows | None) -> Json | None:
        token, token_bytes = (self._token(), "$bytes") if self.decode else ('""', "[]")
        fields = f'"token":{token},"logprob":$value,"bytes":{token_bytes}'
        if self.with_ids or not self.decode:
            fields += ',"token_id":$id'
        content = self._content(rows, fields, fields)
        return content if content is None or self.packed else content | {"refusal": None}

    def generated(self, rows: ScoreRows | None, selected: bool) -> Json | None:
        """The token-in, token-out shape. An id that the caller chose has no known rank."""
        fields = f'"token":{_ID_AS_TOKEN},"token_id":$id,"logprob":$value'
        ranked = fields + ',"rank":$rank'
        return self._content(rows, ranked, fields if selected else ranked)

    def replay(self, output: CompletionOutput) -> Json:
        """A choice's fields for what a trainer replays. The mask and the experts are as vLLM writes them."""
        fields: Json = {}
        if (mask := output.sampling_mask) is not None:
            fields["sampling_mask"] = PackedArray(mask) if self.packed else [row[row >= 0].tolist() for row in mask]
        if output.hidden_states is not None:
            fields["hidden_states"] = PackedArray(output.hidden_states)
        if output.routed_experts is not None:
            np.save(file := io.BytesIO(), output.routed_experts)
            fields["routed_experts"] = pybase64.b64encode_as_string(file.getbuffer())
        return fields

    def tokens(self, rows: ScoreRows) -> RowList:
        return RowList(self.table, _layout(self._token(), blank=None), rows)

    def arrays(self, rows: ScoreRows) -> Json:
        """One array per column, packed or as lists."""
        column = partial(self._column, rows)
        in_id_order = rows["top_ids"].shape != rows["top_logprobs"].shape
        arrays = {
            "token_ids": column("token_id", _IDS),
            "logprobs": column("logprob", _VALUES),
            "ranks": column("rank", _RANKS),
            "top_token_ids": None if in_id_order else column("top_ids", _ID_LISTS),
            "top_logprobs": column("top_logprobs", _VALUE_LISTS),
        }
        if rows["selected_ids"].shape[1]:
            arrays["selected_logprobs"] = column("selected_logprobs", _VALUE_LISTS)
        if self.entropy:
            arrays["entropy"] = column("entropy", _ENTROPIES)
        return arrays

    def _column(self, rows: ScoreRows, name: str, layout: Layout) -> RowList | PackedArray:
        if self.packed:
            return PackedArray(rows[name])
        return RowList(self.table, layout, rows, selected=name == "selected_logprobs")

    def _token(self) -> str:
        return _ID_AS_TOKEN if self.ids_as_tokens else "$token"

    def _content(self, rows: ScoreRows | None, actual: str, alternative: str) -> Json | None:
        if rows is None or self.packed:
            return None if rows is None else self.arrays(rows)
        if self.entropy:
            actual += ',"entropy":$entropy'
        layout = _layout(f'{{{actual},"top_logprobs":[', f"{{{alternative}}}", "]}")
        return {"content": RowList(self.table, layout, rows)}
