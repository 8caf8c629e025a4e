import os

cases = {"": 0, "40 2": 42, "-5 3": -2}
for arguments, want in cases.items():
    assert os.system(f"test $(out/sum {arguments}) = {want}") == 0, arguments
print(len(cases), "passed")
