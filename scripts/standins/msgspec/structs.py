import dataclasses

replace = dataclasses.replace


def asdict(struct):
    return {name: getattr(struct, name) for name in struct.__struct_fields__}
