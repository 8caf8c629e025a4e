# What E2B's code interpreter packages get when they name no template.
# BASE may be any image of Debian's family with pip and Python 3.11 or later.
ARG BASE=python:3.13
FROM ${BASE}

# start.sh needs sudo, and the ready command curl.
ARG PACKAGES="sudo curl jq"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
ARG PIP_FLAGS=""
ARG PYTHON_PACKAGES="beautifulsoup4 openpyxl plotly requests scikit-learn scipy seaborn sympy"
COPY requirements.txt /opt/interpreter/
RUN python3 -m pip install --no-cache-dir ${PIP_FLAGS} -r /opt/interpreter/requirements.txt ${PYTHON_PACKAGES}

COPY bulkhead_interpreter /opt/interpreter/bulkhead_interpreter
COPY --chmod=755 start.sh /opt/interpreter/
RUN python3 -m compileall -q /opt/interpreter \
    && echo /opt/interpreter >"$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/bulkhead_interpreter.pth"

# The account "user", with a home, sudo, and the right to install in /usr/local.
RUN ["/dev/.bulkhead/agent/init", "prepare-e2b"]
USER user
WORKDIR /home/user
