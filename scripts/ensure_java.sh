#!/bin/sh
# Installs Java where that needs no password; otherwise prints the command and fails.
set -eu

if "${JAVA_HOME:+$JAVA_HOME/bin/}java" -version >/dev/null 2>&1; then
    exit 0
fi
if [ -n "${JAVA_HOME:-}" ]; then
    echo "JAVA_HOME is $JAVA_HOME, which has no working bin/java. Correct it or unset it." >&2
    exit 1
fi

has() { command -v "$1" >/dev/null 2>&1; }

if has apt-get; then
    install="apt-get update && apt-get install -y default-jre-headless"
elif has dnf; then
    install="dnf install -y java-17-openjdk-headless"
elif has brew; then
    echo "TorchServe needs Java 17. Run: brew install --cask temurin@17" >&2
    exit 1
else
    echo "TorchServe needs Java 17. Install it, and put java on PATH or set JAVA_HOME." >&2
    exit 1
fi

if [ "$(id -u)" = 0 ]; then
    echo "TorchServe needs Java. Running: $install"
    sh -c "$install"
elif has sudo && sudo -n true 2>/dev/null; then
    echo "TorchServe needs Java. Running with sudo: $install"
    sudo -n sh -c "$install"
else
    echo "TorchServe needs Java 17. Run: sudo sh -c '$install'" >&2
    exit 1
fi
