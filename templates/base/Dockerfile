# What E2B's Sandbox.create() gets when it names no template.
# BASE may be any image of Debian's family.
ARG BASE=python:3.13
FROM ${BASE}

ARG PACKAGES="sudo nodejs npm jq less zip"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

# The account "user", with a home, sudo, and the right to install in /usr/local.
RUN ["/dev/.bulkhead/agent/init", "prepare-e2b"]
USER user
WORKDIR /home/user
