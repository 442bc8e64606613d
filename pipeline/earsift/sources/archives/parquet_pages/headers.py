"""Serialization of Parquet page headers, which are Thrift structs, as dictionaries keyed by field ID."""

from typing import Any, BinaryIO

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TFileObjectTransport, TMemoryBuffer

type ThriftStruct = dict[int, Any]

_MAX_STRING_BYTES = 16 << 20  # strings occur in the page statistics
_READ_METHODS = {
    TType.BOOL: "readBool",
    TType.I32: "readI32",
    TType.I64: "readI64",
    TType.STRING: "readBinary",
}


def read_header(file: BinaryIO) -> ThriftStruct:
    """Read the page header at the current position of `file`."""
    return _read_struct(TCompactProtocol(TFileObjectTransport(file), _MAX_STRING_BYTES))


def serialize_header(header: ThriftStruct) -> bytes:
    """Serialize a `header` whose values are structs, booleans and 32-bit integers."""
    buffer = TMemoryBuffer()
    _write_struct(TCompactProtocol(buffer), header)
    return buffer.getvalue()


def _read_struct(protocol: TCompactProtocol) -> ThriftStruct:
    fields = {}
    protocol.readStructBegin()
    while True:
        _, field_type, field_id = protocol.readFieldBegin()
        if field_type == TType.STOP:
            break
        if field_type == TType.STRUCT:
            fields[field_id] = _read_struct(protocol)
        else:
            fields[field_id] = getattr(protocol, _READ_METHODS[field_type])()
        protocol.readFieldEnd()
    protocol.readStructEnd()
    return fields


def _write_struct(protocol: TCompactProtocol, fields: ThriftStruct) -> None:
    protocol.writeStructBegin("")
    for field_id, value in sorted(fields.items()):
        match value:
            case dict():
                protocol.writeFieldBegin("", TType.STRUCT, field_id)
                _write_struct(protocol, value)
            case bool():
                protocol.writeFieldBegin("", TType.BOOL, field_id)
                protocol.writeBool(value)
            case int():
                protocol.writeFieldBegin("", TType.I32, field_id)
                protocol.writeI32(value)
            case _:
                raise TypeError(f"field {field_id} has the unsupported type {type(value).__name__}")
        protocol.writeFieldEnd()
    protocol.writeFieldStop()
    protocol.writeStructEnd()
