// update_client_version: the owner names the client that a halted run is for. As in Psyche, the nonce stays.
//
// Arguments: new_version (string, at most 96 bytes)
#pragma once

#include "coordinator/accounts.h"

static Status handle_update_client_version(Call *call) {
    Slice version;
    read_string(&call->arguments, &version);

    Run *run;
    TRY(open_run_as_owner(call, &run));

    REQUIRE(is_halted(run), UpdateConfigNotHalted);
    if (version.length > sizeof run->client_version) panic("the client version is longer than 96 bytes");
    store_text(run->client_version, sizeof run->client_version, version);
    return OK;
}
