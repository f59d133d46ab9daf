#!/bin/sh
# Starts nginx with the tokens that the Secret holds.
set -eu
umask 077
folder=$(mktemp -d)
cp "$(dirname "$0")/nginx.conf" "$folder"

: "${SERVEKIT_TOKEN:?the Secret needs a key named token}"
for given in "$SERVEKIT_TOKEN" ${SERVEKIT_OTHER_TOKEN:+"$SERVEKIT_OTHER_TOKEN"}; do
    token=$(printf %s "$given" | tr -d '\r\n') # a Secret made from a file ends in a line break
    if ! printf %s "$token" | grep -Eq '^[A-Za-z0-9_-]{20,}$'; then
        echo "A token is 20 or more letters, digits, - and _. Make one: openssl rand -hex 32" >&2
        exit 1
    fi
    # A pattern, since nginx would ignore the case of a plain string.
    printf '"~^[Bb]earer %s$" 1;\n' "$token" >>"$folder/tokens.conf"
done
exec nginx -e stderr -p "$folder" -c "$folder/nginx.conf"
